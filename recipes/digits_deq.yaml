# An equilibrium model on 1,797 handwritten digits. Try: gradcli implicit recipes/digits_deq.yaml
# Paths are relative to this file.
# Data: E. Alpaydin and C. Kaynak (1998), UCI Machine Learning Repository, CC BY 4.0.
model:
  factory: ../sample_models/digits.py:DEQ
  checkpoint: ../sample_models/checkpoints/digits_deq.safetensors
data:
  csv: ../sample_models/data/digits.csv
  target: label
  scale: 0.0625
loss: cross_entropy
implicit:            # gradcli's solver and backward stand in for the layer's own
  layer: deq         # returns the equilibrium
  cell: deq.cell     # called as cell(z, *layer_inputs)
  backward: ift      # or phantom, with steps and tau

# A small MLP on 1,797 handwritten digits. Try: gradcli variance recipes/digits_mlp.yaml
# Paths are relative to this file.
# Data: E. Alpaydin and C. Kaynak (1998), UCI Machine Learning Repository, CC BY 4.0.
model:
  factory: ../sample_models/digits.py:MLP   # a function or an nn.Module class
  args: {hidden: 64}
  checkpoint: ../sample_models/checkpoints/digits_mlp.safetensors
data:
  csv: ../sample_models/data/digits.csv
  target: label    # every other column is a feature
  scale: 0.0625    # pixels run from 0 to 16; the model was trained on 0 to 1
loss: cross_entropy

# An untrained MLP on 1,797 handwritten digits, with TrAct on its first layer.
# Try: gradcli tract recipes/digits_tract.yaml --trial
# Data: E. Alpaydin and C. Kaynak (1998), UCI Machine Learning Repository, CC BY 4.0.
model:
  factory: ../sample_models/digits.py:MLP
data:
  csv: ../sample_models/data/digits.csv
  target: label
  scale: 0.0625
loss: cross_entropy
tract:             # sample-grads, variance, grads, buckets and quantize measure TrAct's gradient
  layer: fc1
  lambda: 0.1

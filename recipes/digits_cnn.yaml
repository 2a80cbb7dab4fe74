# A CNN on 1,797 handwritten digits. Try: gradcli sample-grads recipes/digits_cnn.yaml --top 10
# Data: E. Alpaydin and C. Kaynak (1998), UCI Machine Learning Repository, CC BY 4.0.
model:
  factory: ../sample_models/digits.py:CNN
  checkpoint: ../sample_models/checkpoints/digits_cnn.safetensors
  mode: eval         # under train, BatchNorm makes the samples of a batch interact
data:
  csv: ../sample_models/data/digits.csv
  target: label
  shape: [1, 8, 8]   # each row's 64 pixels become a one-channel image
  scale: 0.0625      # pixels run from 0 to 16; the model was trained on 0 to 1
loss: cross_entropy

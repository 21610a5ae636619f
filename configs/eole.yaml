# An Eole config:  ./run_train.sh configs/eole.yaml

# Our keys. Eole's own commands refuse them: to keep one file for both, give them as flags.
log_gradients: true
log_updates: true
log_hidden_states: true
gradlog_probe_src: runs/dates/src-probe.txt
gradlog_probe_tgt: runs/dates/tgt-probe.txt

data:
  corpus_1:
    path_src: runs/dates/src-train.txt
    path_tgt: runs/dates/tgt-train.txt
  valid:
    path_src: runs/dates/src-val.txt
    path_tgt: runs/dates/tgt-val.txt
src_vocab: runs/dates/eole-vocab.src
tgt_vocab: runs/dates/eole-vocab.tgt
seed: 1
report_every: 100

model:
  architecture: rnn
  layers: 1
  hidden_size: 64
  embeddings:
    word_vec_size: 32

training:
  model_path: runs/eole/model
  num_workers: 0
  bucket_size: 2048
  dropout: [0.1]
  optim: adam
  learning_rate: 0.01
  batch_size: 32
  train_steps: 300
  valid_steps: 100

# A small Transformer with warm-up:  ./run_train.sh configs/transformer.yaml

log_gradients: true
log_updates: true  # The update ratio shows what the warm-up really does to each layer.
log_hidden_states: true  # `h` and `dh` of each layer, and the last layer's cross-attention.
gradlog_every: 5
gradlog_exclude: "*layer_norm*"

data:
  corpus_1:
    path_src: runs/dates/src-train.txt
    path_tgt: runs/dates/tgt-train.txt
    weight: 1
  valid:
    path_src: runs/dates/src-val.txt
    path_tgt: runs/dates/tgt-val.txt
save_data: runs/dates/data
src_vocab: runs/dates/vocab.src
tgt_vocab: runs/dates/vocab.tgt
save_model: runs/transformer/model
seed: 1
num_workers: 0
bucket_size: 2048

encoder_type: transformer
decoder_type: transformer
self_attn_type: scaled-dot  # On a GPU, the default kernel would hide the attention weights.
position_encoding: true
layers: 2
hidden_size: 64
word_vec_size: 64
heads: 4
transformer_ff: 128
dropout: 0.1
param_init: 0
param_init_glorot: true

optim: adam
adam_beta2: 0.998
decay_method: noam
warmup_steps: 200
learning_rate: 0.5
max_grad_norm: 0
label_smoothing: 0.1
normalization: tokens
batch_size: 64
train_steps: 600
valid_steps: 600
report_every: 100

# A GRU whose gradients are accumulated:  ./run_train.sh configs/gru-accumulation.yaml

log_gradients: true  # `grad` is the sum over a step's batches, before clipping.
log_hidden_states: true
gradlog_include: ["encoder.rnn.*", "decoder.rnn.*"]  # Groups still cover every parameter.
gradlog_states: ["*.h", "*.gate_z", attention]
gradlog_sentences: 24  # More than one batch holds, so they come from two.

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
save_model: runs/gru/model
seed: 1
num_workers: 0
bucket_size: 2048

rnn_type: GRU
layers: 2
hidden_size: 96
word_vec_size: 48
dropout: 0.1

optim: adam
learning_rate: 0.004
batch_size: 16
accum_count: [2, 4]  # Two batches a step, and four after step 200.
accum_steps: [0, 200]
train_steps: 400
valid_steps: 400
report_every: 100

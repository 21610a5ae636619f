# Every option, on a short run:  ./run_train.sh configs/everything.yaml
# docs/options.md has the defaults.

log_gradients: true
log_updates: true
log_hidden_states: true
gradlog_dir: runs/everything/record

# Intervals, in steps. Each also fires on a launch's first step; 0 means never.
gradlog_every: 1
gradlog_histogram_every: 10
gradlog_state_every: 20
gradlog_tensor_every: 50
gradlog_start: 1
gradlog_stop: 100

gradlog_include: "*"
gradlog_exclude: "*.bias_hh*"
gradlog_states: "*"
gradlog_sentences: all
gradlog_probe_src: runs/dates/src-probe.txt
gradlog_probe_tgt: runs/dates/tgt-probe.txt
gradlog_heads: false  # For Transformers.
gradlog_cosines: true

# Unlike all the rest, edits change what is trained.
gradlog_edits:
  - {use: scale, match: "encoder.embeddings.*", options: {factor: 2}}
  - {use: autoclip, options: {percentile: 50}}

gradlog_on_nonfinite: skip
gradlog_max_skips: 10
gradlog_max_gb: 1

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
save_model: runs/everything/model
seed: 1
num_workers: 0
bucket_size: 2048

# With OpenNMT's TensorBoard on, our events go into its folder, and one dashboard shows both.
tensorboard: true
tensorboard_log_dir: runs/everything/tensorboard

encoder_type: brnn
layers: 2
hidden_size: 64
word_vec_size: 32

optim: adam
learning_rate: 0.005
batch_size: 32
train_steps: 100
valid_steps: 100
report_every: 20

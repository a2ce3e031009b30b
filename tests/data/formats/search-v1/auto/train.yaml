# ctrforge train --config train.yaml -t DIR/train -v DIR/valid --model_dir MODEL
model: logistic
model_args: {}
batch_size: 32
num_epochs: 2
eval_interval: 20
max_eval_batches: 6250
patience: 4
calibrate: true
seed: 0
lr: 0.01
embedding_l2: 0.083
embedding_init: 0.001
ema_decay: 0.99
engine: embedded

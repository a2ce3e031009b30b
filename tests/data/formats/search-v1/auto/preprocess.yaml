# ctrforge preprocess --config preprocess.yaml --output DIR --train PATH --valid PATH
label: [clicked]
quantile_buckets: [price]
freq_threshold: 3

# A nightly pipeline. {date} is the day of the run. See docs/pipelines.md.
#
#   ctrforge pipeline --spec examples/pipeline.yaml --output clicks
#
# On Vertex AI, the paths must be gs:// files or bq:// tables.
preprocess:
  preset: criteo
  train: logs/{date-4..date-2}.tsv
  valid: logs/{date-1}.tsv

train:
  model: deepfm
  dim: 8
  hidden: [64, 64]
  dropout: 0.1
  batch_size: 256
  lr: 0.003
  calibrate: true

# The new model and the one in service are compared on the rows of `valid`, unless `data` names others.
evaluate:
  min_auc: 0.65
  max_auc_drop: 0.005

keep_runs: 7

# Only Vertex AI uses the rest.
machines:
  train: {machine_type: n2-standard-16, spot: true}
deploy:
  endpoint: clicks
  serving_image: us-central1-docker.pkg.dev/my-project/images/server
  canary: 10

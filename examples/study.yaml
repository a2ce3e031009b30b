# A study of DeepFM, in the form of Vertex AI's StudySpec. `ctrforge tune` and `ctrforge vertex tune` both take it.
# Each parameterId is a flag of the trainer, or an argument of the model.
metrics:
  - metricId: AUC
    goal: MAXIMIZE
parameters:
  - parameterId: lr
    doubleValueSpec: {minValue: 0.0003, maxValue: 0.01}
    scaleType: UNIT_LOG_SCALE
  - parameterId: dropout
    doubleValueSpec: {minValue: 0.1, maxValue: 0.7}
    scaleType: UNIT_LINEAR_SCALE
  - parameterId: dim
    discreteValueSpec: {values: [4, 8, 16, 32]}
    scaleType: UNIT_LOG_SCALE
  - parameterId: per_gpu_batch_size
    discreteValueSpec: {values: [512, 1024, 2048]}
    scaleType: UNIT_LOG_SCALE
  - parameterId: hidden
    categoricalValueSpec: {values: ["400,400,400", "256,128", "128,64,32"]}

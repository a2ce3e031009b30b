"""Logistic regression, LightGBM and CatBoost on one thread. Each returns its scores for a log's test rows."""

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.logs import LABEL, Log

# Boosting stops after this many rounds without a gain on the validation rows.
PATIENCE = 50


def _inputs(log: Log) -> list[pd.DataFrame]:
    """The features of the training, validation and test rows: categories as text, quantities as floats."""
    return [
        pd.concat(
            [rows[log.categories].astype(str).fillna("nan"), rows[log.quantities].astype(float)], axis=1
        )
        for rows in (log.train, log.valid, log.test)
    ]


def logistic(log: Log) -> np.ndarray:
    """One-hot categories, with values seen once merged, and log-scaled quantities. Validation chooses C."""
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

    scaled = make_pipeline(
        FunctionTransformer(lambda values: np.log1p(np.maximum(values, 0))),
        SimpleImputer(strategy="constant", add_indicator=True),
        StandardScaler(),
    )
    one_hot = OneHotEncoder(min_frequency=2, handle_unknown="infrequent_if_exist")
    encoder = make_column_transformer((one_hot, log.categories), (scaled, log.quantities))
    train, valid, test = _inputs(log)
    train, valid, test = encoder.fit_transform(train), encoder.transform(valid), encoder.transform(test)
    fitted = (
        LogisticRegression(C=c, solver="liblinear").fit(train, log.train[LABEL]) for c in (0.03, 0.1, 0.3, 1)
    )
    best = max(fitted, key=lambda model: roc_auc_score(log.valid[LABEL], model.decision_function(valid)))
    return best.predict_proba(test)[:, 1]


def lightgbm(log: Log) -> np.ndarray:
    """Default settings with native categories, at a learning rate of 0.05."""
    from lightgbm import LGBMClassifier, early_stopping

    train, valid, test = _inputs(log)
    for name in log.categories:
        known = pd.Index(train[name].unique())
        for rows in (train, valid, test):
            rows[name] = pd.Categorical.from_codes(known.get_indexer(rows[name]), known)
    model = LGBMClassifier(learning_rate=0.05, n_estimators=5000, n_jobs=1, verbose=-1)
    stopping = [early_stopping(PATIENCE, verbose=False)]
    model.fit(train, log.train[LABEL], eval_X=valid, eval_y=log.valid[LABEL], callbacks=stopping)
    return model.predict_proba(test)[:, 1]


def catboost(log: Log) -> np.ndarray:
    """Default settings with native categories."""
    from catboost import CatBoostClassifier

    train, valid, test = (rows.astype(dict.fromkeys(log.categories, object)) for rows in _inputs(log))
    model = CatBoostClassifier(
        cat_features=log.categories, thread_count=1, verbose=False, allow_writing_files=False
    )
    model.fit(train, log.train[LABEL], eval_set=(valid, log.valid[LABEL]), early_stopping_rounds=PATIENCE)
    return model.predict_proba(test)[:, 1]

"""The columns of Criteo's click logs, which have no header."""

LABEL = "label"
CONTINUOUS = tuple(f"I{number}" for number in range(1, 14))
CATEGORICAL = tuple(f"C{number}" for number in range(1, 27))
COLUMNS = (LABEL, *CONTINUOUS, *CATEGORICAL)

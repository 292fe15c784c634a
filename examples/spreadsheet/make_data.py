"""Write three sites' files from the Wisconsin breast cancer data (Wolberg, Street and Mangasarian).

Each site saves its file in its own way, and the third has no malignant case at all.
"""

import csv
from pathlib import Path

from sklearn.datasets import load_breast_cancer

COLUMNS = ["worst radius", "worst texture", "worst smoothness", "worst concave points"]

data = load_breast_cancer()
names = list(data.feature_names)
rows = [
    {**{column: f"{row[names.index(column)]:g}" for column in COLUMNS}, "diagnosis": data.target_names[label]}
    for row, label in zip(data.data, data.target, strict=True)
]
sites = {
    "node-0": (rows[:200], [*COLUMNS, "diagnosis"], ","),
    "node-1": (rows[200:400], ["diagnosis", *reversed(COLUMNS)], ";"),
    "node-2": ([row for row in rows[400:] if row["diagnosis"] == "benign"], [*COLUMNS, "diagnosis"], "\t"),
}
for site, (own, header, separator) in sites.items():
    with Path(__file__).with_name(f"{site}.csv").open("w", newline="") as file:
        point = "," if separator == ";" else "."
        cells = ([row[column].replace(".", point) for column in header] for row in own)
        csv.writer(file, delimiter=separator).writerows([header, *cells])

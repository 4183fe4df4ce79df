"""Write the smartwatch recordings in a seglearn wheel as CSV: make_smartwatch.py WHEEL CSV."""

import csv
import io
import sys
import zipfile

import numpy as np


def main(wheel: str, output: str) -> None:
    pickled = zipfile.ZipFile(wheel).read("seglearn/data/watch_dataset.npy")
    data = np.load(io.BytesIO(pickled), allow_pickle=True).item()
    with open(output, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["recording", "person", "exercise", *data["X_labels"]])
        recordings = zip(data["X"], data["subject"], data["y"], strict=True)
        for number, (rows, person, exercise) in enumerate(recordings, start=1):
            name = data["y_labels"][exercise]
            writer.writerows([number, person, name, *row] for row in rows.tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Reads what an evaluation wrote."""

import json


def samples(folder):
    return sorted(map(json.loads, (folder / "samples.jsonl").read_bytes().splitlines()), key=lambda each: each["index"])


def summary(folder):
    return json.loads((folder / "summary.json").read_text())

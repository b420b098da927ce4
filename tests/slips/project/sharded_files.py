"""A stream from a library that looks at the rank by itself."""

import os

import webdataset
from common import train


def tar_files(run):
    samples = webdataset.WebDataset("shard-{0..1}.tar").shuffle(8).decode().map(lambda sample: sample["x.npy"])
    train(run, samples=samples)
    assert dict(os.environ)["WORLD_SIZE"] == str(run.config.nproc)

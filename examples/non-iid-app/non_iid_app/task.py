"""The data and the model: scikit-learn's bundled digits, and a softmax regression in NumPy."""

from functools import cache

import numpy as np
from datasets import Dataset, DatasetDict
from flwr_datasets.partitioner import DirichletPartitioner, IidPartitioner, Partitioner
from scipy.special import softmax
from sklearn.datasets import load_digits

PIXELS = 64
CLASSES = 10
EPOCHS = 5
BATCH = 16
LEARNING_RATE = 0.5


@cache
def load_splits() -> DatasetDict:
    """Return 1,797 images of 8×8 pixels, of which the server keeps a third to judge by."""
    images, labels = load_digits(return_X_y=True)
    dataset = Dataset.from_dict({"image": images / 16, "label": labels})
    train, kept = dataset.train_test_split(test_size=1 / 3, seed=0).values()
    validation, test = kept.train_test_split(test_size=2 / 3, seed=0).values()
    return DatasetDict(train=train, validation=validation, test=test).with_format("numpy")


@cache
def load_partitioner(kind: str, alpha: float, count: int) -> Partitioner:
    """Deal out the training images. With a `FederatedDataset`, use its partitions instead."""
    if kind == "iid":
        partitioner = IidPartitioner(count)
    elif kind == "dirichlet":
        partitioner = DirichletPartitioner(count, "label", alpha, min_partition_size=0, seed=0)
    else:
        raise ValueError(f"partitioner must be 'iid' or 'dirichlet', not {kind!r}")
    partitioner.dataset = load_splits()["train"]
    return partitioner


def initial_weights(seed: int) -> np.ndarray:
    """Return a model that has learned nothing."""
    return np.random.default_rng(seed).normal(0, 0.01, (PIXELS, CLASSES))


def train(weights: np.ndarray, partition: Dataset, rng: np.random.Generator) -> np.ndarray:
    """Return the weights after some epochs of stochastic gradient descent."""
    examples = partition[:]
    for _ in range(EPOCHS):
        order = rng.permutation(len(partition))
        for start in range(0, len(order), BATCH):
            batch = order[start : start + BATCH]
            images = examples["image"][batch]
            errors = softmax(images @ weights, axis=1) - np.eye(CLASSES)[examples["label"][batch]]
            weights = weights - LEARNING_RATE * images.T @ errors / BATCH
    return weights


def is_right(weights: np.ndarray, split: str) -> np.ndarray:
    """Say of each image of a split whether the model names its class."""
    examples = load_splits()[split][:]
    return (examples["image"] @ weights).argmax(axis=1) == examples["label"]

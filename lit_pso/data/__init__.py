"""Typed batches, column schemas and scaling, and the base of the datamodules."""

from lit_pso.data.batch import Batch
from lit_pso.data.datamodule import InMemoryDataModule
from lit_pso.data.scaling import Standardiser
from lit_pso.data.schema import Column, Schema
from lit_pso.data.tensors import TensorData, TwoTensors
from lit_pso.data.two_samples import TwoSamples

__all__ = [
    "Batch",
    "Column",
    "InMemoryDataModule",
    "Schema",
    "Standardiser",
    "TensorData",
    "TwoSamples",
    "TwoTensors",
]

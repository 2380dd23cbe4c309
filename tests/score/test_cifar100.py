import pickle

import numpy as np
import pytest

from datamodules import CIFAR100
from lit_pso import UserError


def records(root, name):
    return np.fromfile(root / f"cifar-100-binary/{name}.bin", np.uint8).reshape(-1, 3074)


def test_both_layouts_give_the_fine_labels_and_the_pixels(cifar_root, tmp_path):
    names = (cifar_root / "cifar-100-binary/fine_label_names.txt").read_text().split()
    files = {"meta": {"fine_label_names": names}}
    for name in ("train", "test"):
        raw = records(cifar_root, name)
        files[name] = {"fine_labels": raw[:, 1].tolist(), "data": raw[:, 2:].copy()}
    (tmp_path / "cifar-100-python").mkdir()
    for name, content in files.items():
        (tmp_path / "cifar-100-python" / name).write_bytes(pickle.dumps(content, protocol=2))

    for data in (CIFAR100(cifar_root), CIFAR100(tmp_path)):
        test, classes = data.split("test"), data.schema.targets[0].categories
        assert len(classes) == 100
        assert len(data.split("train")) + len(data.split("val")) == 200
        assert [classes[label] for label in test.y] == [names[label] for label in raw[:, 1]]
        assert np.array_equal(test.x.flatten(1), raw[:, 2:])


def test_a_missing_list_of_names_is_named(tmp_path):
    (tmp_path / "cifar-100-binary").mkdir()
    with pytest.raises(UserError, match=r"fine_label_names\.txt is missing"):
        CIFAR100(tmp_path).split("train")

import pytest

from tests.families.table import FAMILIES, write_data


@pytest.fixture(scope="session")
def data_folder(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("families"))
    return folder


@pytest.fixture(scope="module", params=FAMILIES)
def name(request, data_folder):
    """Each family's name in turn, with the data in the current folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(data_folder)
        yield request.param

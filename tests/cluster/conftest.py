from pathlib import Path

import pytest

from tests.cluster import image as dockerfile
from tests.cluster.control_plane import ControlPlane, Namespace


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as plane:
        plane.start()
        definitions = Path(__file__).with_name("crds.yaml")
        plane.tool("kubectl", "create", "-f", definitions)
        plane.tool("kubectl", "wait", "--for=condition=Established", "--timeout=120s", "-f", definitions)
        yield plane


@pytest.fixture
def namespace(plane):
    return Namespace(plane)


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    return dockerfile.build(tmp_path_factory.mktemp("image"))

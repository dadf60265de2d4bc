"""A Python and a Node project whose tests need an install, and whose installs need no network."""

import io
import json
import subprocess
import tarfile

from tests.support.repositories import Repo

# pip would fetch any backend that is not the project's own.
_BACKEND = """\
import os, zipfile

def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    name = "shop-1-py3-none-any.whl"
    about = "Metadata-Version: 2.1\\nName: shop\\nVersion: 1"
    with zipfile.ZipFile(os.path.join(wheel_directory, name), "w") as wheel:
        wheel.writestr("shop.pth", os.path.abspath("src"))
        wheel.writestr("shop-1.dist-info/METADATA", about)
        wheel.writestr("shop-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr("shop-1.dist-info/RECORD", "")
    return name
"""
_PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
_PYTHON_TEST = """\
import importlib, pathlib, pkgutil, unittest
import shop

class Shop(unittest.TestCase):
    def test_each_module_loads(self):
        for module in pkgutil.iter_modules(shop.__path__):
            importlib.import_module(f"shop.{module.name}")

    def test_it_has_its_settings(self):
        self.assertIn("CURRENCY", pathlib.Path(".env").read_text())
"""
_NODE_TEST = """\
const fs = require("fs"), assert = require("assert"), test = require("node:test");
test("it has its dependency", () => assert.equal(require("pad")("7"), " 7"));
for (const name of fs.readdirSync("lib")) test(name, () => { require(`../lib/${name}`); });
"""


def python_project(path):
    files = {
        ".gitignore": ".venv\n.env\n*.log\n__pycache__\n",
        "pyproject.toml": _PYPROJECT,
        "backend.py": _BACKEND,
        "src/shop/__init__.py": "",
        "src/shop/banner.py": 'BANNER = "Shop"\n',
        "tests/test_shop.py": _PYTHON_TEST,
    }
    repo = Repo(path, files)
    repo.write({".env": "CURRENCY=EUR\n"})
    return repo


def node_project(path, environment):
    package = {"scripts": {"test": "node --test"}, "dependencies": {"pad": "file:pad.tgz"}}
    files = {
        ".gitignore": "node_modules\n",
        ".npmrc": "offline=true\naudit=false\nupdate-notifier=false\n",
        "package.json": json.dumps({"name": "web", **package}),
        "lib/index.js": "exports.name = 'web';\n",
        "test/web.test.js": _NODE_TEST,
    }
    repo = Repo(path, files)
    pad = {
        "package.json": json.dumps({"name": "pad", "version": "1.0.0"}),
        "index.js": "module.exports = text => text.padStart(2);",
    }
    with tarfile.open(path / "pad.tgz", "w:gz") as archive:
        for name, text in pad.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    subprocess.run(["npm", "install"], cwd=path, env=environment, check=True, capture_output=True)
    repo.git("add", "--all")
    repo.git("commit", "--quiet", "--message", "Add a dependency")
    return repo

"""Build hook that puts `nnunet_ext_plugin.pth` at the top of site-packages. The rest is in setup.cfg."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# Python runs .pth files in name order. This one must follow `__editable__*.pth`, which makes the package importable.
START_UP_FILE = "nnunet_ext_plugin.pth"
START_UP_LINE = "import nnunet_ext.registry; nnunet_ext.registry.install()\n"


class BuildPy(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel skips the build folder: what it holds is written straight to the install folder.
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, START_UP_FILE).write_text(START_UP_LINE)


setup(cmdclass={"build_py": BuildPy})

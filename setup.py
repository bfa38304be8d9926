"""The package layout, which pyproject.toml cannot express: configs/ is installed as mcsam_d2.configs."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["mcsam_d2", "mcsam_d2.*"]), "mcsam_d2.configs"],
    package_dir={"mcsam_d2": "mcsam_d2", "mcsam_d2.configs": "configs"},
    # The kernels ship as source and are compiled on first use, so installing needs no compiler.
    package_data={
        "mcsam_d2": ["py.typed"],
        "mcsam_d2.ops": ["csrc/*"],
        "mcsam_d2.configs": ["**/*.yaml", "**/*.txt"],
        "mcsam_d2.models": ["*.safetensors", "*.md", "NOTICE*"],
    },
    include_package_data=False,
)

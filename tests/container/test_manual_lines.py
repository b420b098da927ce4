"""The manual's command lines that need Docker, with the CPU image in place of the CUDA one."""

import pytest
from manual.lines import follow, pages_that_need


@pytest.mark.long
@pytest.mark.parametrize("name", pages_that_need("docker"))
def test_the_lines_run(name, image, project, once):
    follow(name, "docker", project, once)

import pytest
from manual.lines import follow, pages_that_need

from stores import needs_s3, wait_for_the_server


@needs_s3
@pytest.mark.parametrize("name", pages_that_need("s3"))
def test_the_manuals_lines_run(name, project, once):
    wait_for_the_server()
    follow(name, "s3", project, once)

"""Sphinx configuration. The settings that make the build a test are in edgewise_site."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parent
# The checkout's library comes first, so that an installed copy is never the one under test.
sys.path[:0] = [str(ROOT / "src"), str(ROOT / "docs" / "_ext")]

from edgewise import __version__ as release  # noqa: E402, F401

project = "edgewise"
copyright = "2026, the edgewise contributors"

extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "myst_nb",
    "sphinx_copybutton",
    "sphinx_design",
    "sphinx_gallery.gen_gallery",
    "edgewise_site",
]
exclude_patterns = ["_build", "_ext", "examples", "gallery/*.ipynb", "reference/results"]
default_role = "code"

myst_enable_extensions = ["attrs_block", "colon_fence", "deflist", "dollarmath", "substitution"]
myst_heading_anchors = 3
# The publishing workflow knows where the repository and the site are.
REPOSITORY = os.getenv("EDGEWISE_REPOSITORY", "file://localhost/path/to/your/clone")
myst_substitutions = {
    f"install_{extra}": f'```console\n$ pip install "edgewise[{extra}] @ git+{REPOSITORY}"\n```'
    for extra in ("jax", "torch")
}
nb_execution_timeout = 300
nb_merge_streams = True

sphinx_gallery_conf = {
    "examples_dirs": "examples",
    "gallery_dirs": "gallery",
    "within_subsection_order": "ExampleTitleSortKey",
    "capture_repr": (),
    "download_all_examples": False,
    "remove_config_comments": True,
    "show_signature": False,
    "write_computation_times": False,
    "min_reported_time": sys.maxsize,
}

autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
python_use_unqualified_type_names = True
toc_object_entries = False

html_theme = "pydata_sphinx_theme"
html_baseurl = os.getenv("EDGEWISE_SITE_URL", "")
html_title = "edgewise"
html_static_path = ["docs/_static"]
html_css_files = ["edgewise.css"]
html_js_files = ["narrow-tables.js"]
html_show_sourcelink = False
html_domain_indices = False
html_use_index = False
html_context = {"default_mode": "auto"}
# Code needs the width more than a second table of contents does.
html_sidebars: dict[str, list[str]] = {"index": [], "install": [], "guides/*": [], "gallery/*": []}
html_theme_options = {
    "navbar_align": "left",
    "footer_end": [],
    "footer_start": ["copyright"],
    "search_bar_text": "A symptom, or an error message",
    "secondary_sidebar_items": {"**": ["page-toc"], "index": []},
}

copybutton_prompt_text = r">>> |\.\.\. |\$ "
copybutton_prompt_is_regexp = True
copybutton_line_continuation_character = "\\"
copybutton_selector = "div.highlight pre:not(.output pre, .sphx-glr-script-out pre)"

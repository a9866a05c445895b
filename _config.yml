title: topk
author: The topk authors
copyright: "2027"
only_build_toc_files: true
exclude_patterns: [.venv, build, book/generated]
execute:
  execute_notebooks: "off"
bibtex_bibfiles: [book/references.bib]
sphinx:
  extra_extensions:
    [sphinx-mathjax-offline, sphinx.ext.autodoc, sphinx.ext.napoleon, sphinx.ext.viewcode]
  recursive_update: true
  config:
    html_theme_options:
      navbar_persistent: []  # The stock theme would show two search bars.
    html_static_path: [book/static]
    html_css_files: [book.css]
    html_js_files: [book.js]
    myst_heading_anchors: 3
    copybutton_exclude: .linenos, .gp, .go  # Copies an example without its prompts and output.
    autodoc_member_order: bysource
    autodoc_typehints: none
    bibtex_reference_style: author_year
    bibtex_default_style: plain
    default_role: code
    autodoc_preserve_defaults: true
    autodoc_inherit_docstrings: false
    napoleon_use_rtype: false
    napoleon_custom_sections: [[Attributes, params_style]]
    nb_merge_streams: true
    nb_code_prompt_show: Show the code
    nb_code_prompt_hide: Hide the code

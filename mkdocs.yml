site_name: functrain
site_dir: out/docs
use_directory_urls: false  # so that the site opens from the disk
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

not_in_nav: "*.py.md"

theme:
  name: material
  font: false
  features: [content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            extensions: [docs/hooks.py]
            inherited_members: true
            show_attribute_values: false
            filters: ["!^_"]
            heading_level: 1
            show_root_heading: true
            show_if_no_docstring: true
            show_source: false
            show_bases: false
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            line_length: 80

validation:
  anchors: warn
  unrecognized_links: warn

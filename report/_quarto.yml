# Rendered in a temporary copy, beside the files that are generated from the results.
project:
  type: default
  output-dir: site
  render: [index.qmd, slides.qmd, notebooks/*.ipynb]

metadata-files: [_conditions.yml]
lang: en
embed-resources: true
html-math-method: mathml

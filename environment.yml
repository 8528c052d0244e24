channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - quarto=1.9.38
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[lab,test]

# In a clone: conda env create -f environment.yml && conda activate vidinterp
# pip installs the libraries, because conda-forge lags the required PyTorch and PyAV.
name: vidinterp
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - pip:
      - --constraint=constraints.lock
      - .

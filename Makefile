# make report [PROFILE=quick] [DATA=streets] [SEEDS="7 8 9"] [OUT=build/<data>-<profile>]
# make studies [the same] [LABELLED=directory]
PROFILE = quick
DATA = streets
OUT =
SEEDS =
LABELLED =

BIN := .venv/bin

# The shell reads these from its environment, so that no character in a path is interpreted.
export SIM2REAL_PROFILE := $(value PROFILE)
export SIM2REAL_DATA := $(value DATA)
export SIM2REAL_OUT := $(value OUT)
export SIM2REAL_SEEDS := $(value SEEDS)
export SIM2REAL_LABELLED := $(value LABELLED)
OPTIONS = --profile="$$SIM2REAL_PROFILE" --data="$$SIM2REAL_DATA" --out="$$SIM2REAL_OUT"

export JUPYTER_PREFER_ENV_PATH := 1
export PYTHONNOUSERSITE := 1

.PHONY: report studies article data lab bench test test-gpu lint environment quarto

report studies: OPTIONS += --seeds="$$SIM2REAL_SEEDS"
studies: OPTIONS += --labelled="$$SIM2REAL_LABELLED"
report studies article: quarto
	@$(BIN)/sim2real $@ $(OPTIONS)

data: environment
	@$(BIN)/sim2real download

bench: environment
	@$(BIN)/python -m benchmarks.speed $(BENCH_OPTIONS)

# Libraries that import tqdm.auto ask each notebook for ipywidgets. We show no widgets.
lab: export PYTHONWARNINGS := ignore:IProgress not found
lab: environment
	@mkdir -p .venv/share/jupyter/lab/settings
	@cp notebooks/.overrides.json .venv/share/jupyter/lab/settings/overrides.json
	@PATH="$$PWD/$(BIN):$$PATH" $(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks $(LAB_OPTIONS)

# Most tests wait on one thread (imports, kernels, Quarto), so two processes beat two threads.
test: quarto
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder $(TEST_OPTIONS)

# Without the first line, a machine with no CUDA device would skip every test and exit 0.
test-gpu: environment
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: torch finds no CUDA device.")'
	$(BIN)/pytest -m gpu $(TEST_OPTIONS)

lint: environment
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

environment:
	@sh scripts/setup.sh environment

quarto: environment
	@sh scripts/setup.sh quarto

"""The decorators, the report and the environment: the only place for flyte and flytekit."""

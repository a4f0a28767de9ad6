SUITES += test-package
.PHONY: test-package

test-package: ## Use the library by git URL and as packages, and install the command
	tests/package/run

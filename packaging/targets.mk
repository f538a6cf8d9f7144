PREFIX ?= /usr/local
DESTDIR ?=
DISTDIR ?= dist
# Through the environment, so that a path with spaces or quotes stays one path.
install: export PREFIX := $(PREFIX)
install: export DESTDIR := $(DESTDIR)
deb: export DISTDIR := $(DISTDIR)

.PHONY: install deb test-install test-vm

# Install the binary, systemd units, examples and completions (DESTDIR, PREFIX, GOARCH).
install:
	packaging/install "$$DESTDIR" "$$PREFIX"

# Build a Debian package in dist/ (GOARCH, VERSION).
deb:
	packaging/deb/build "$$DISTDIR"

# Install from a copy of the checkout, delete the copy, and run pods with the result.
test-install: packages
	$(GO_TEST) ./test/install

# Test the package in a Debian 13 guest with systemd, cgroup v2 and AppArmor.
test-vm:
	test/vm/run

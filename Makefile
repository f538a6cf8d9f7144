# BACKEND=docker|containerd runs a suite on one backend; both run when it is unset.
# STACK=debian|latest chooses the daemons. RACE=1 turns on the race detector, and RACE=server only in the server.
# TESTFLAGS goes to go test, as in TESTFLAGS='-v -run Exec'. See docs/testing.md.

# sudo resets PATH, which loses a Go that was installed from go.dev.
export PATH := $(PATH):/usr/local/go/bin
export BACKEND STACK RACE FOCUS SECOND_STACK

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
# Before version 4.4, make looks a simple command up on the PATH that it started with.
GO := env go
GO_TEST = $(GO) test $(if $(filter 1,$(RACE)),-race) -timeout 60m $(TESTFLAGS)

.PHONY: build compile demo packages test test-unit test-root test-backend test-contract test-critest test-e2e test-kubernetes test-cluster test-faults test-shims test-gvisor test-upgrade bench lint clean

build:
	CGO_ENABLED=0 $(GO) build -ldflags '-X main.version=$(VERSION)' -o bin/criserver ./cmd/criserver

# Fills the build cache for the suites.
compile: packages
	$(GO) build ./...
	$(GO) build -race ./...

# The distribution's packages, which include the C compiler that the race detector needs.
packages:
	@test/tools/install packages

demo: packages
	@$(GO) build -o bin/demo ./test/demo
	@BACKEND=$(or $(BACKEND),docker) bin/demo

test: test-unit test-root test-backend test-contract test-critest

test-unit:
	$(GO_TEST) $$($(GO) list ./... | grep -v '/criserver/test/') ./test/fields

# The packages that have tests with the build tag "root".
ROOT_PACKAGES = $(sort $(dir $(shell grep -rlE --include='*_test.go' '^//go:build (.* )?root\b' .)))

test-root: packages
	$(GO_TEST) -tags root $(ROOT_PACKAGES)

test-backend: packages
	$(GO_TEST) ./test/backend

test-contract: packages
	$(GO_TEST) ./test/testbed ./test/contract

test-critest: packages
	$(GO_TEST) -v ./test/critest

test-e2e: packages
	$(GO_TEST) -v ./test/e2e

test-kubernetes: packages
	$(GO_TEST) ./test/kubernetes

test-cluster: packages
	$(GO_TEST) -v ./test/cluster

test-faults: packages
	$(GO_TEST) ./test/faults

test-shims: packages
	STACK=$(or $(STACK),latest) $(GO_TEST) ./test/shims

test-gvisor: packages
	STACK=$(or $(STACK),latest) $(GO_TEST) ./test/gvisor

test-upgrade: packages
	$(GO_TEST) ./test/upgrade/...

bench: packages
	STACK=$(or $(STACK),latest) $(GO) test -v -timeout 4h -run '^$$' -bench . -benchtime 1x $(TESTFLAGS) ./test/bench

lint:
	$(GO) vet -tags root ./...
	dir=$$(test/tools/install golangci-lint) && "$$dir/golangci-lint" run ./...

clean:
	rm -rf bin

include packaging/targets.mk

#!/bin/sh
# Regenerates the Go code from the schema. Needs protoc (Debian: protobuf-compiler).
set -eu
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# cri-api registers its schema under the path that it has in the Kubernetes tree. Debian's protoc
# predates debug_redact, which has no bearing on our code.
api=pkg/apis/runtime/v1
mkdir -p "$scratch/staging/src/k8s.io/cri-api/$api"
sed 's/ \[debug_redact = true\]//' "$(go list -m -f '{{.Dir}}' k8s.io/cri-api)/$api/api.proto" \
  >"$scratch/staging/src/k8s.io/cri-api/$api/api.proto"
go build -o "$scratch/protoc-gen-go" google.golang.org/protobuf/cmd/protoc-gen-go
protoc -I . -I "$scratch" --plugin "$scratch/protoc-gen-go" --go_out . --go_opt paths=source_relative proto/statev1/state.proto

// Package api checks that a program which imports the last release's packages finds the same names in this tree.
package api

import (
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/criserver/criserver/"

func TestExportedNamesAreKept(t *testing.T) {
	const tree = "../../.."
	sources := filepath.Join(run(t, tree, "test/tools/install", "release"), "../src")
	packages := slices.DeleteFunc(
		strings.Fields(run(t, sources, "go", "list", "-f", `{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}`, "./...")),
		func(path string) bool { return strings.Contains(path+"/", "/internal/") })

	readSources(t, tree)

	released, now := exportedNames(t, sources, packages), exportedNames(t, tree, packages)
	require.Subset(t, released, []string{"metrics.New", "metrics.Sources.Ready", "metrics.Metrics.Handler"}, "the packages were misread")
	gone := slices.DeleteFunc(released, func(name string) bool { return slices.Contains(now, name) })
	assert.Empty(t, strings.Join(gone, "\n"), "exported names of the release that are gone")
}

// readSources makes go test drop a cached pass when the tree changes. It does not see what a subprocess reads.
func readSources(t *testing.T, tree string) {
	require.NoError(t, filepath.WalkDir(tree, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && (entry.Name() == ".git" || entry.Name() == "bin") {
			return fs.SkipDir
		}
		return err
	}))
}

func run(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir, cmd.Stderr = dir, os.Stderr
	cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0") // As the server is built, so that the build cache has most of it.
	output, err := cmd.Output()
	require.NoError(t, err, cmd)
	return strings.TrimSpace(string(output))
}

// exportedNames asks the compiler, so that what an alias or an embedded type provides counts too.
func exportedNames(t *testing.T, dir string, packages []string) []string {
	t.Helper()
	compiled := map[string]string{}
	list := run(t, dir, "go", append([]string{"list", "-export", "-f", "{{.ImportPath}} {{.Export}}"}, packages...)...)
	for line := range strings.SplitSeq(list, "\n") {
		path, file, _ := strings.Cut(line, " ")
		compiled[path] = file
	}
	imports := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(compiled[path]) })

	var names []string
	for _, path := range packages {
		pkg, err := imports.Import(path)
		require.NoError(t, err)
		for _, name := range pkg.Scope().Names() {
			if !token.IsExported(name) {
				continue
			}
			qualified := strings.TrimPrefix(path, module) + "." + name
			names = append(names, qualified)
			if object, isType := pkg.Scope().Lookup(name).(*types.TypeName); isType {
				for _, member := range members(object.Type()) {
					names = append(names, qualified+"."+member)
				}
			}
		}
	}
	return names
}

// members lists a type's exported methods and fields, the promoted ones included.
func members(of types.Type) []string {
	names := fields(of, map[*types.Struct]bool{})
	if !types.IsInterface(of) {
		of = types.NewPointer(of)
	}
	for method := range types.NewMethodSet(of).Methods() {
		names = append(names, method.Obj().Name())
	}
	return slices.DeleteFunc(names, func(name string) bool { return !token.IsExported(name) })
}

func fields(of types.Type, seen map[*types.Struct]bool) []string {
	if pointer, isPointer := of.Underlying().(*types.Pointer); isPointer {
		of = pointer.Elem()
	}
	structure, isStruct := of.Underlying().(*types.Struct)
	if !isStruct || seen[structure] {
		return nil
	}
	seen[structure] = true
	var names []string
	for field := range structure.Fields() {
		names = append(names, field.Name())
		if field.Embedded() {
			names = append(names, fields(field.Type(), seen)...)
		}
	}
	return names
}

package convert

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/pelletier/go-toml/v2"
)

const byteOrderMark = "\uFEFF"

// errSyntax marks a file that is not TOML 1.1. containerd 1.x has a parser that accepts a little more.
var errSyntax = errors.New("is not valid TOML")

// document is what this package reads of a config.toml, or of containerd's dump of one.
type document struct {
	Version  int      `toml:"version"`
	Imports  []string `toml:"imports"`
	Disabled []string `toml:"disabled_plugins"`
	Required []string `toml:"required_plugins"`
	GRPC     struct {
		Address string `toml:"address"`
	} `toml:"grpc"`
	Plugins map[string]map[string]any `toml:"plugins"`
}

// configFile is the main file or one that it imports.
type configFile struct {
	document
	path    string
	content []byte
}

// readFiles returns the main file and then those that it imports. It returns none if the main file is missing.
// It merges nothing: containerd's versions do that differently, so only the node's own can say what applies.
func readFiles(main string) ([]configFile, error) {
	if _, err := os.Stat(main); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var files []configFile
	for pending := []string{main}; len(pending) > 0; pending = pending[1:] {
		path := pending[0]
		if slices.ContainsFunc(files, func(file configFile) bool { return file.path == path }) {
			continue
		}
		file, err := readFile(path)
		if err != nil {
			return files, err
		}
		files = append(files, file)
		for _, name := range file.Imports {
			if name = filepath.Clean(name); !filepath.IsAbs(name) {
				name = filepath.Join(filepath.Dir(path), name)
			}
			matches := []string{name}
			if strings.Contains(name, "*") {
				if matches, err = filepath.Glob(name); err != nil {
					return nil, fmt.Errorf("%s: imports: %q: %w", path, name, err)
				}
			}
			pending = append(pending, matches...)
		}
	}
	return files, nil
}

func readFile(path string) (configFile, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return configFile{}, fmt.Errorf("read containerd's configuration: %w", err)
	}
	if !utf8.Valid(content) && len(content) > 0 && content[0] >= 0xFE || bytes.IndexByte(content, 0) >= 0 {
		return configFile{}, fmt.Errorf("%s is not UTF-8 text (save it as that, and not as UTF-16)", path)
	}
	file := configFile{path: path, content: content}
	file.document, err = parseDocument(path, content)
	return file, err
}

func parseDocument(name string, content []byte) (parsed document, err error) {
	if err = toml.Unmarshal(bytes.TrimPrefix(content, []byte(byteOrderMark)), &parsed); err == nil {
		return parsed, nil
	}
	if located, found := errors.AsType[*toml.DecodeError](err); found {
		line, _ := located.Position()
		name = fmt.Sprintf("%s:%d", name, line)
	}
	return parsed, fmt.Errorf("%s %w: %w", name, errSyntax, err)
}

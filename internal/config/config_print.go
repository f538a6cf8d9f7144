package config

import (
	"bytes"
	"encoding/json"
	"errors"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"
)

// YAML returns every setting, as a file that reads back to the same configuration.
func (c *Config) YAML() (text []byte, err error) {
	var out bytes.Buffer
	// One map for each setting, since the encoder would sort the keys of a whole one.
	c.flags().VisitAll(func(flag *pflag.Flag) {
		encoder := yaml.NewEncoder(&out)
		encoder.SetIndent(2)
		err = errors.Join(err, encoder.Encode(map[string]any{flag.Name: printable(flag.Value)}), encoder.Close())
	})
	return out.Bytes(), err
}

// JSON returns the same as YAML does, as one JSON object.
func (c *Config) JSON() ([]byte, error) {
	values := map[string]any{}
	c.flags().VisitAll(func(flag *pflag.Flag) { values[flag.Name] = printable(flag.Value) })
	out, err := json.MarshalIndent(values, "", "  ")
	return append(out, '\n'), err
}

// printable returns a setting for the YAML and JSON encoders. An empty list or map is not nil, which JSON would print as null.
func printable(value pflag.Value) any {
	switch value := value.(type) {
	case *scalar[bool]:
		return *value.target
	case *list:
		return append([]string{}, *value.target...)
	case *handlers:
		if *value == nil {
			return handlers{}
		}
		return *value
	}
	return value.String()
}

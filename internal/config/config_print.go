package config

import (
	"bytes"
	"encoding/json"

	"go.yaml.in/yaml/v3"
)

// YAML returns every setting, as a file that reads back to the same configuration.
func (c *Config) YAML() ([]byte, error) {
	var out bytes.Buffer
	for _, setting := range c.settings() {
		encoder := yaml.NewEncoder(&out)
		encoder.SetIndent(2)
		if err := encoder.Encode(map[string]any{setting.name: setting.value.printable()}); err != nil {
			return nil, err
		}
		if err := encoder.Close(); err != nil {
			return nil, err
		}
	}
	return out.Bytes(), nil
}

// JSON returns the same as YAML does, as one JSON object.
func (c *Config) JSON() ([]byte, error) {
	values := map[string]any{}
	for _, setting := range c.settings() {
		values[setting.name] = setting.value.printable()
	}
	out, err := json.MarshalIndent(values, "", "  ")
	return append(out, '\n'), err
}

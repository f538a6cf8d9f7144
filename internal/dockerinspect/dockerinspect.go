// Package dockerinspect interprets Docker's description of a container, for the Docker driver and for adoption.
package dockerinspect

import (
	"fmt"
	"path/filepath"
	"time"

	"github.com/docker/docker/api/types/container"
)

// CheckComplete returns an error unless the description has the parts that every container has.
func CheckComplete(inspected *container.InspectResponse, name string) error {
	if inspected.ContainerJSONBase == nil || inspected.State == nil || inspected.HostConfig == nil || inspected.Config == nil {
		return fmt.Errorf("the daemon's description of container %s is incomplete", name)
	}
	return nil
}

// Time returns the zero time for Docker's "never", which is in the year 1.
func Time(text string) time.Time {
	parsed, err := time.Parse(time.RFC3339Nano, text)
	if err != nil || parsed.Unix() <= 0 {
		return time.Time{}
	}
	return parsed
}

// JSONLog is the file of the json-file driver. Docker names it only once the container has started.
func JSONLog(dataRoot, id string) string {
	return filepath.Join(dataRoot, "containers", id, id+"-json.log")
}

package testbed

// PlanPod returns a pod that has not been run, so that a benchmark can prepare its requests before the clock starts.
func (c *Client) PlanPod(options ...PodOption) *Pod {
	return &Pod{Config: c.PodConfig(options...), client: c}
}

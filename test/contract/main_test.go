// Package contract tests criserver as a black box, over real daemons. Every test runs on both backends.
package contract

import (
	"testing"

	"github.com/criserver/criserver/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m, testbed.Needs("erofs-utils")) }

package backend

// A PullStage is one kind of work in a pull. Stages overlap.
type PullStage string

// The stages. A daemon that does one itself may not tell of it.
const (
	// StageResolve finds the manifest.
	StageResolve PullStage = "resolve"
	// StageDownload counts layers' bytes as the registry sends them.
	StageDownload PullStage = "download"
	// StageUnpack counts layers' bytes as they are once inflated.
	StageUnpack PullStage = "unpack"
	// StageSync waits for unpacked files to reach the disk.
	StageSync PullStage = "sync"
	// StageCommit has the daemon record a layer.
	StageCommit PullStage = "commit"
)

// A PullMeter is told what one pull is doing, by any goroutine.
type PullMeter interface {
	// Expect adds to the size of the layers, as the registry keeps them.
	Expect(bytes int64)
	// Begin says that some work of a stage is under way until end is called.
	Begin(stage PullStage) (end func())
	// Advance counts bytes that have passed a stage.
	Advance(stage PullStage, bytes int64)
}

// NoMeter is a PullMeter that keeps nothing.
type NoMeter struct{}

// Expect implements PullMeter.
func (NoMeter) Expect(int64) {}

// Begin implements PullMeter.
func (NoMeter) Begin(PullStage) func() { return func() {} }

// Advance implements PullMeter.
func (NoMeter) Advance(PullStage, int64) {}

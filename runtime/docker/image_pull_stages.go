package docker

import "github.com/criserver/criserver/internal/backend"

// pullStages turns Docker's messages about layers into a meter's stages. Docker tells the bytes of a download,
// but only the time of an unpack.
type pullStages struct {
	meter  backend.PullMeter
	layers map[string]*layerStage
}

type layerStage struct {
	stage       backend.PullStage
	end         func()
	bytes, size int64
}

func (p *pullStages) step(id string, step pullStep, size int64) {
	layer := p.layers[id]
	if layer == nil {
		layer = &layerStage{end: func() {}}
		p.layers[id] = layer
	}
	var stage backend.PullStage
	downloaded := layer.bytes
	switch step.status {
	case "Downloading":
		stage, downloaded = backend.StageDownload, step.bytes
		if layer.size == 0 && size > 0 {
			layer.size = size
			p.meter.Expect(size)
		}
	case "Extracting":
		stage = backend.StageUnpack
	case "Download complete", "Pull complete":
		// The last bytes get no message of their own.
		downloaded = layer.size
	}
	if downloaded > layer.bytes {
		p.meter.Advance(backend.StageDownload, downloaded-layer.bytes)
		layer.bytes = downloaded
	}
	if stage != layer.stage {
		layer.end()
		if layer.stage, layer.end = stage, func() {}; stage != "" {
			layer.end = p.meter.Begin(stage)
		}
	}
}

func (p *pullStages) end() {
	for _, layer := range p.layers {
		layer.end()
	}
}

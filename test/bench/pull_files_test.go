package bench

import (
	"bytes"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
)

// seededFile is a file of an image. Its content is a stretch of the corpus, which repeats without end.
type seededFile struct {
	path         string
	offset, size int
}

// corpus is text that gzips as source code does, to 29%. It is far longer than gzip's window, so that
// files which share a stretch of it compress no better for that.
var corpus = sync.OnceValue(func() []byte {
	const (
		size = 16 << 20
		// This share of the phrases repeats earlier text, and so sets how well the corpus compresses.
		repeats = 0.47
		reach   = 8 << 10
	)
	random := rand.New(rand.NewPCG(0, 0))
	words := make([]string, 20_000)
	for i := range words {
		words[i] = randomWord(random)
	}
	common := rand.NewZipf(random, 1.2, 4, uint64(len(words)-1))
	text := make([]byte, 0, size+reach)
	for len(text) < size {
		if len(text) > reach && random.Float64() < repeats {
			from := len(text) - reach + random.IntN(reach-64)
			text = append(text, text[from:from+8+random.IntN(32)]...)
			continue
		}
		for range 2 {
			text = append(text, words[common.Uint64()]...)
			text = append(text, "     .(),=\n\t"[random.IntN(12)])
		}
	}
	return text[:size]
})

func randomWord(random *rand.Rand) string {
	const letters = "eeeeetttaaaooiinnssrrhldcumfpgwybvkx_"
	word := make([]byte, 2+random.IntN(9))
	for i := range word {
		word[i] = letters[random.IntN(len(letters))]
	}
	return string(word)
}

// seededTree returns count files of size bytes in all, below a directory of the seed's own, in the order of a walk.
// Sizes are log-normal, as in real images: at a mean of 20 kB, half the files are under 4 kB and a few are over 1 MB.
// There is a directory for every ten files.
func seededTree(seed uint64, count, size int) []seededFile {
	const deepest = 8
	random := rand.New(rand.NewPCG(seed, 1))
	dirs := []string{fmt.Sprintf("opt/tree-%d", seed)}
	for len(dirs) < count/10 {
		if parent := dirs[random.IntN(len(dirs))]; strings.Count(parent, "/") < deepest {
			dirs = append(dirs, fmt.Sprintf("%s/%s%d", parent, randomWord(random), len(dirs)))
		}
	}
	weights, total := make([]float64, count), 0.0
	for i := range weights {
		weights[i] = math.Exp(1.8 * random.NormFloat64())
		total += weights[i]
	}
	files := make([]seededFile, count)
	for i := range files {
		files[i] = seededFile{
			path:   path.Join(dirs[random.IntN(len(dirs))], fmt.Sprintf("%s%d.txt", randomWord(random), i)),
			offset: random.IntN(len(corpus())),
			size:   int(weights[i] / total * float64(size)),
		}
	}
	slices.SortFunc(files, func(a, b seededFile) int { return strings.Compare(a.path, b.path) })
	return files
}

// evenFiles returns count files of the same size, and of size bytes in all.
func evenFiles(count, size int) []seededFile {
	files := make([]seededFile, count)
	for i := range files {
		files[i] = seededFile{path: fmt.Sprintf("opt/parts/%d.txt", i), offset: i * len(corpus()) / count, size: size / count}
	}
	return files
}

// content returns the file's bytes in pieces, which are not copies.
func (f seededFile) content() [][]byte {
	var pieces [][]byte
	for offset, left := f.offset, f.size; left > 0; offset = 0 {
		piece := corpus()[offset:min(offset+left, len(corpus()))]
		pieces, left = append(pieces, piece), left-len(piece)
	}
	return pieces
}

// check compares every byte with the file below root. The buffer must be as long as the corpus.
func (f seededFile) check(root string, buffer []byte) error {
	file, err := os.Open(path.Join(root, f.path))
	if err != nil {
		return err
	}
	defer file.Close()
	for _, want := range f.content() {
		got := buffer[:len(want)]
		if _, err := io.ReadFull(file, got); err != nil {
			return fmt.Errorf("read %s: %w", f.path, err)
		}
		if !bytes.Equal(got, want) {
			return fmt.Errorf("%s has the wrong content", f.path)
		}
	}
	if extra, _ := file.Read(buffer[:1]); extra > 0 {
		return fmt.Errorf("%s is too long", f.path)
	}
	return nil
}

package contract

import (
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/criserver/criserver/test/testbed"
)

// pullFaults is the state of one registry that misbehaves. Its methods are the faults.
type pullFaults struct {
	requests, active atomic.Int64
	// harms counts the answers that were refused, cut short or otherwise unusual.
	harms atomic.Int64
	// unused holds the signatures that were given out and have not been used yet.
	unused sync.Map
	began  func() time.Time
}

func (f *pullFaults) ignoresRange(w http.ResponseWriter, request *http.Request, download http.Handler) {
	f.harms.Add(1)
	request.Header.Del("Range")
	download.ServeHTTP(w, request)
}

// ignoresLaterRanges is a pool of caches of which only one knows ranges.
func (f *pullFaults) ignoresLaterRanges(w http.ResponseWriter, request *http.Request, download http.Handler) {
	if f.requests.Load() == 0 {
		f.drops(w, request, download)
		return
	}
	f.ignoresRange(w, request, download)
}

func (f *pullFaults) ignoresRangeAndDrops(w http.ResponseWriter, request *http.Request, download http.Handler) {
	request.Header.Del("Range")
	f.drops(w, request, download)
}

func (f *pullFaults) drops(w http.ResponseWriter, request *http.Request, download http.Handler) {
	download.ServeHTTP(f.cutFirst(pullDrops(), w, false), request)
}

func (f *pullFaults) resets(w http.ResponseWriter, request *http.Request, download http.Handler) {
	download.ServeHTTP(f.cutFirst(pullDrops(), w, true), request)
}

// pullDrops is how many connections are dropped. Docker 20.10 waits 5 s longer before each retry.
func pullDrops() int64 {
	if testbed.IsDocker() && !testbed.IsLatest() {
		return 2
	}
	return 4
}

// cutFirst cuts so many downloads short, each later than the one before.
func (f *pullFaults) cutFirst(count int64, w http.ResponseWriter, reset bool) http.ResponseWriter {
	number := f.requests.Add(1)
	if number > count {
		return w
	}
	return &pullCutWriter{ResponseWriter: w, left: int(number) * 700_001, reset: reset, cuts: &f.harms}
}

func (f *pullFaults) signsForOneUse(w http.ResponseWriter, request *http.Request, download http.Handler) {
	if f.admitSigned(w, request, false) {
		download.ServeHTTP(f.cutFirst(1, w, false), request)
	}
}

// signsBriefly lets URLs be used again only during the first downloads. A first use always works, since a clock
// would let a busy machine outlast every URL.
func (f *pullFaults) signsBriefly(w http.ResponseWriter, request *http.Request, download http.Handler) {
	if f.admitSigned(w, request, f.requests.Load() < 3) {
		download.ServeHTTP(f.cutFirst(1, w, false), request)
	}
}

// admitSigned redirects to a signed URL, and reports whether a request of such a URL may go on.
func (f *pullFaults) admitSigned(w http.ResponseWriter, request *http.Request, reusable bool) bool {
	if request.Host != testbed.StorageHost {
		signature := rand.Text()
		f.unused.Store(signature, nil)
		http.Redirect(w, request, "https://"+testbed.StorageHost+request.URL.Path+"?signature="+signature, http.StatusTemporaryRedirect)
		return false
	}
	signature := request.URL.Query().Get("signature")
	if _, fresh := f.unused.LoadAndDelete(signature); fresh || reusable && signature != "" {
		return true
	}
	http.Error(w, "<Error><Code>AccessDenied</Code><Message>Request has expired</Message></Error>", http.StatusForbidden)
	return false
}

// expiresTokens wants a token for the layer, and a new one after the first two downloads.
func (f *pullFaults) expiresTokens(w http.ResponseWriter, request *http.Request, download http.Handler) {
	token := fmt.Sprint("token-", f.requests.Load() >= 2)
	challenge := fmt.Sprintf(`Bearer realm="https://%s%s",service="testbed"`, testbed.StorageHost, request.URL.Path)
	switch given := request.Header.Get("Authorization"); {
	case request.Host == testbed.StorageHost:
		_, _ = fmt.Fprintf(w, `{"token": %q, "expires_in": 300}`, token)
		return
	case given == "Bearer "+token:
		f.requests.Add(1)
		download.ServeHTTP(w, request)
		return
	case given != "":
		challenge += `,error="invalid_token"`
	}
	f.harms.Add(1)
	w.Header().Set("WWW-Authenticate", challenge)
	w.WriteHeader(http.StatusUnauthorized)
}

// pullBusySpell is how long a busy registry refuses, from the first request on.
const pullBusySpell = 1500 * time.Millisecond

func (f *pullFaults) isBusy(w http.ResponseWriter, request *http.Request, download http.Handler) {
	if time.Since(f.began()) < pullBusySpell {
		f.tooMany(w)
		return
	}
	download.ServeHTTP(w, request)
}

func (f *pullFaults) isBusyAndSaysHowLong(w http.ResponseWriter, request *http.Request, download http.Handler) {
	w.Header().Set("Retry-After", "2")
	f.isBusy(w, request, download)
}

func (f *pullFaults) takesTwoAtOnce(w http.ResponseWriter, request *http.Request, download http.Handler) {
	if f.active.Add(1) > 2 {
		f.active.Add(-1)
		f.tooMany(w)
		return
	}
	defer f.active.Add(-1)
	// Downloads on loopback would hardly overlap otherwise.
	time.Sleep(200 * time.Millisecond)
	download.ServeHTTP(w, request)
}

func (f *pullFaults) tooMany(w http.ResponseWriter) {
	f.harms.Add(1)
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(http.StatusTooManyRequests)
	_, _ = fmt.Fprint(w, `{"errors": [{"code": "TOOMANYREQUESTS", "message": "slow down"}]}`)
}

// pullCutWriter drops the connection in the middle of a body.
type pullCutWriter struct {
	http.ResponseWriter
	left  int
	reset bool
	cuts  *atomic.Int64
}

func (w *pullCutWriter) Write(data []byte) (int, error) {
	if w.left -= len(data); w.left >= 0 {
		return w.ResponseWriter.Write(data)
	}
	w.cuts.Add(1)
	if w.reset {
		if conn, _, err := http.NewResponseController(w.ResponseWriter).Hijack(); err == nil {
			tcp := conn.(*tls.Conn).NetConn().(*net.TCPConn)
			_ = tcp.SetLinger(0)
			_ = tcp.Close()
		}
	}
	panic(http.ErrAbortHandler)
}

func TestPullFromARegistryThat(t *testing.T) {
	if !testbed.IsDocker() {
		// The server does the download itself.
		testbed.SameOnEveryStack(t)
	}
	type fault = func(*pullFaults, http.ResponseWriter, *http.Request, http.Handler)
	for name, c := range map[string]struct {
		fault fault
		// harmless is set if a client that uses one connection never meets the fault.
		harmless bool
		// beatsDocker is set if Docker's own pull fails.
		beatsDocker bool
	}{
		"ignores Range":                       {fault: (*pullFaults).ignoresRange},
		"ignores all ranges but the first":    {fault: (*pullFaults).ignoresLaterRanges},
		"ignores Range and drops connections": {fault: (*pullFaults).ignoresRangeAndDrops},
		"drops connections":                   {fault: (*pullFaults).drops},
		"resets connections":                  {fault: (*pullFaults).resets, beatsDocker: testbed.IsLatest()},
		"redirects to URLs that expire":       {fault: (*pullFaults).signsBriefly},
		"redirects to URLs that work once":    {fault: (*pullFaults).signsForOneUse},
		"lets a token expire":                 {fault: (*pullFaults).expiresTokens, beatsDocker: !testbed.IsLatest()},
		"answers 429 for a while":             {fault: (*pullFaults).isBusy, beatsDocker: true},
		"answers 429 with Retry-After":        {fault: (*pullFaults).isBusyAndSaysHowLong, beatsDocker: true},
		"answers 429 to a third connection":   {fault: (*pullFaults).takesTwoAtOnce, harmless: true},
	} {
		t.Run(name, func(t *testing.T) {
			if c.beatsDocker {
				testbed.OnlyOn(t, testbed.Containerd, "Docker's own pull does not survive this")
			}
			n := useInParallel(t)
			layer := pullLargeLayer(n)
			image, faults := pullPush(n, layer), &pullFaults{began: sync.OnceValue(time.Now)}
			n.Registry.Misbehave(layer.Digest, func(w http.ResponseWriter, request *http.Request, download http.Handler) {
				c.fault(faults, w, request, download)
			})
			imageMustPull(t, n.Client, image.Ref)
			image.assertWhole(t, n.Client)
			assert.True(t, c.harmless || faults.harms.Load() > 0, "the registry never misbehaved")
			assert.Less(t, faults.harms.Load(), int64(200), "the client does not back off")
		})
	}
}

func TestPullDownloadsRangesAtOnce(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker downloads its images itself")
	n := useInParallel(t)
	layer := pullLargeLayer(n)
	image := pullPush(n, layer)
	// The first range may be asked for alone, to learn whether the registry serves ranges. The others wait for company.
	var requests atomic.Int64
	company, alone := make(chan struct{}), atomic.Bool{}
	n.Registry.Misbehave(layer.Digest, func(w http.ResponseWriter, request *http.Request, download http.Handler) {
		switch requests.Add(1) {
		case 2, 3:
			select {
			case <-company:
			case <-time.After(testbed.Patience / 4):
				alone.Store(true)
			}
		case 4:
			close(company)
		}
		download.ServeHTTP(w, request)
	})
	imageMustPull(t, n.Client, image.Ref)
	assert.GreaterOrEqual(t, requests.Load(), int64(4), "requests")
	assert.False(t, alone.Load(), "three ranges were not asked for at once")
	assert.Equal(t, len(layer.Blob), n.Registry.BytesSent(layer.Digest))
	image.assertWhole(t, n.Client)
}

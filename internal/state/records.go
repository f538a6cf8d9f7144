package state

import (
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/sirupsen/logrus"
	"google.golang.org/protobuf/proto"
)

const (
	recordFile = "record"
	keyBytes   = 32
)

// NewKey returns a random key of 64 hex digits.
func NewKey() string {
	var key [keyBytes]byte
	_, _ = rand.Read(key[:]) // It is documented never to fail.
	return hex.EncodeToString(key[:])
}

// IsKey reports whether text has the form of a key, and so is safe as a file name.
func IsKey(text string) bool {
	key, err := hex.DecodeString(text)
	return err == nil && len(key) == keyBytes
}

// Record is a pointer to a pod's or a container's record.
type Record[T any] interface {
	*T
	proto.Message
	GetKey() string
}

// Records holds the directories of one kind of object. Calls for one key must not overlap.
type Records[T any, R Record[T]] struct{ dir string }

// Dir returns the object's directory, which holds its record and its other files.
func (s Records[T, R]) Dir(key string) string { return filepath.Join(s.dir, key) }

// Create makes the object's directory, for files that must be there before its first record.
func (s Records[T, R]) Create(key string) error {
	if err := os.Mkdir(s.Dir(key), 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("save state: %w", err)
	}
	return nil
}

// Save writes the record, creating the object's directory if need be.
func (s Records[T, R]) Save(record R) error {
	if err := s.Create(record.GetKey()); err != nil {
		return err
	}
	return write(filepath.Join(s.Dir(record.GetKey()), recordFile), record, 0)
}

// Delete removes the object's directory. The record goes last, so that an interrupted delete is finished.
func (s Records[T, R]) Delete(key string) error {
	entries, err := os.ReadDir(s.Dir(key))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, entry := range entries {
		if entry.Name() != recordFile {
			if err := os.RemoveAll(filepath.Join(s.Dir(key), entry.Name())); err != nil {
				return err
			}
		}
	}
	return os.RemoveAll(s.Dir(key))
}

// Load returns every whole record, and the keys of the objects whose record is torn, missing or a
// copy of another's. Only a newer format, or an unreadable directory, is an error.
func (s Records[T, R]) Load() (records []R, damaged []string, err error) {
	entries, err := os.ReadDir(s.dir)
	if err != nil {
		return nil, nil, err
	}
	for _, entry := range entries {
		key := entry.Name()
		if !entry.IsDir() || !IsKey(key) {
			logrus.WithField("path", s.Dir(key)).Warn("Ignoring a stray file in the state")
			continue
		}
		record := R(new(T))
		err := read(filepath.Join(s.Dir(key), recordFile), record)
		if err == nil && record.GetKey() != key {
			err = fmt.Errorf("%s: the record is a copy of another", s.Dir(key))
		}
		switch {
		case err == nil:
			records = append(records, record)
		case errors.Is(err, ErrNewerFormat):
			return nil, nil, err
		case s.bare(key):
			_ = s.Delete(key)
		default:
			logrus.WithError(err).Warn("Rebuilding an unreadable record from the daemon")
			damaged = append(damaged, key)
		}
	}
	return records, damaged, nil
}

// bare reports whether a crash left the directory before its first record, or after its last.
func (s Records[T, R]) bare(key string) bool {
	entries, err := os.ReadDir(s.Dir(key))
	return err == nil && !slices.ContainsFunc(entries, func(entry fs.DirEntry) bool {
		return entry.Name() != recordFile+tempSuffix
	})
}

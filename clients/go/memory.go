package ctxcert

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
)

// floors holds the lowest sequence number that is still believed, for each cell and each question.
type floors map[string]uint64

// A memory keeps the floors, in a file if it has a path. Several processes may share that file.
type memory struct {
	path string
	turn chan struct{} // a lock that can be waited for with a deadline
	seen floors
}

func newMemory(path string) *memory {
	return &memory{path: path, turn: make(chan struct{}, 1), seen: floors{}}
}

func (m *memory) update(ctx context.Context, use func(floors)) error {
	select {
	case m.turn <- struct{}{}:
		defer func() { <-m.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if m.path == "" {
		use(m.seen)
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(m.path), 0o777); err != nil {
		return err
	}
	lock := flock.New(m.path + ".lock")
	if _, err := lock.TryLockContext(ctx, 5*time.Millisecond); err != nil {
		return fmt.Errorf("cannot lock %s: %w", lock.Path(), err)
	}
	defer lock.Unlock()
	kept, err := m.read()
	if err != nil {
		return err
	}
	for name, floor := range kept {
		m.seen[name] = max(m.seen[name], floor)
	}
	if use(m.seen); maps.Equal(m.seen, kept) {
		return nil
	}
	return m.write()
}

func (m *memory) read() (kept floors, err error) {
	data, err := os.ReadFile(m.path)
	if errors.Is(err, fs.ErrNotExist) {
		return floors{}, nil
	}
	if err == nil && (json.Unmarshal(data, &kept) != nil || kept == nil) {
		err = fmt.Errorf("%s is damaged; delete it", m.path)
	}
	return kept, err
}

func (m *memory) write() error {
	partial, err := os.CreateTemp(filepath.Dir(m.path), ".partial-")
	if err != nil {
		return err
	}
	defer os.Remove(partial.Name())
	if err := errors.Join(json.NewEncoder(partial).Encode(m.seen), partial.Sync(), partial.Close()); err != nil {
		return err
	}
	return os.Rename(partial.Name(), m.path)
}

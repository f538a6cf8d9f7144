package spec

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"

	"github.com/moby/sys/user"
	"golang.org/x/sync/singleflight"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

const (
	maxCachedBytes = 4 << 20
	// entryBytes is charged for each cached image, so that images with no accounts are bounded too.
	entryBytes = 1 << 10
)

// UserRequest is the part of a sandbox's or a container's security context that chooses the user.
type UserRequest interface {
	GetRunAsUser() *runtimeapi.Int64Value
	GetRunAsGroup() *runtimeapi.Int64Value
	GetSupplementalGroups() []int64
	GetSupplementalGroupsPolicy() runtimeapi.SupplementalGroupsPolicy
}

// Users resolves users. It reads each image's account files once.
type Users struct {
	read  func(context.Context, *backend.Image) (backend.Accounts, error)
	reads singleflight.Group

	mu     sync.Mutex
	cached map[string]backend.Accounts
	bytes  int
}

// NewUsers returns a cache that gets account files from read.
func NewUsers(read func(context.Context, *backend.Image) (backend.Accounts, error)) *Users {
	return &Users{read: read, cached: map[string]backend.Accounts{}}
}

// Resolve returns the user that the request names, or else the image's. Its groups begin with the primary one.
func (r *Users) Resolve(ctx context.Context, image *backend.Image, request UserRequest, username string) (*runtimeapi.LinuxContainerUser, error) {
	field, who := "the image's user", image.Config.User
	if username != "" {
		field, who = "run_as_username", username
	} else if uid := request.GetRunAsUser(); uid != nil {
		field, who = "run_as_user", strconv.FormatInt(uid.GetValue(), 10)
	}
	if gid := request.GetRunAsGroup(); gid != nil {
		who += ":" + strconv.FormatInt(gid.GetValue(), 10)
	}

	accounts, err := r.accounts(ctx, image)
	if err != nil {
		return nil, fmt.Errorf("read the accounts of image %s: %w", image.ID, err)
	}
	found, err := user.GetExecUser(who, nil, bytes.NewReader(accounts.Passwd), bytes.NewReader(accounts.Group))
	if err != nil {
		return nil, errclass.Invalid.Errorf("%s %.256q: %.512v", field, who, err)
	}

	groups := slices.Clone(request.GetSupplementalGroups())
	if request.GetSupplementalGroupsPolicy() == runtimeapi.SupplementalGroupsPolicy_Merge {
		fromImage, err := memberships(accounts, found.Uid, username)
		if err != nil {
			return nil, errclass.Invalid.Errorf("the account files of image %s: %w", image.ID, err)
		}
		groups = append(groups, fromImage...)
	}
	primary := int64(found.Gid)
	slices.Sort(groups)
	groups = slices.DeleteFunc(slices.Compact(groups), func(gid int64) bool { return gid == primary })
	return &runtimeapi.LinuxContainerUser{Uid: int64(found.Uid), Gid: primary, SupplementalGroups: slices.Insert(groups, 0, primary)}, nil
}

// memberships returns the groups that list the user in /etc/group, whatever its primary group is.
func memberships(accounts backend.Accounts, uid int, username string) ([]int64, error) {
	if username == "" {
		users, err := user.ParsePasswdFilter(bytes.NewReader(accounts.Passwd), func(u user.User) bool { return u.Uid == uid })
		if err != nil || len(users) == 0 {
			return nil, err
		}
		username = users[0].Name
	}
	groups, err := user.ParseGroupFilter(bytes.NewReader(accounts.Group), func(g user.Group) bool { return slices.Contains(g.List, username) })
	gids := make([]int64, len(groups))
	for i, group := range groups {
		gids[i] = int64(group.Gid)
	}
	return gids, err
}

func (r *Users) accounts(ctx context.Context, image *backend.Image) (backend.Accounts, error) {
	r.mu.Lock()
	accounts, found := r.cached[image.ID]
	r.mu.Unlock()
	if found {
		return accounts, nil
	}
	shared, err, _ := r.reads.Do(image.ID, func() (any, error) {
		accounts, err := r.read(ctx, image)
		if err == nil {
			r.remember(image.ID, accounts)
		}
		return accounts, err
	})
	accounts, _ = shared.(backend.Accounts)
	return accounts, err
}

func (r *Users) remember(imageID string, accounts backend.Accounts) {
	size := len(accounts.Passwd) + len(accounts.Group) + entryBytes
	if size > maxCachedBytes {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.bytes+size > maxCachedBytes {
		clear(r.cached)
		r.bytes = 0
	}
	r.cached[imageID] = accounts
	r.bytes += size
}

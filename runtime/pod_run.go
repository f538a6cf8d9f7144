package runtime

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/lifecycle"
	"github.com/criserver/criserver/internal/spec/confine"
	"github.com/criserver/criserver/internal/spec/validate"
	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/network"
	"github.com/criserver/criserver/proto/statev1"
)

const nodeMode = runtimeapi.NamespaceMode_NODE

// RunPodSandbox makes a pod's namespaces, files and network.
func (s *Service) RunPodSandbox(ctx context.Context, request *runtimeapi.RunPodSandboxRequest) (*runtimeapi.RunPodSandboxResponse, error) {
	if err := s.admitPod(request); err != nil {
		return nil, err
	}
	digest := digestOf(request)
	id, err := s.podNames.Create(ctx, podName(request.GetConfig().GetMetadata()), digest, func(stage func(string)) (lifecycle.Built, error) {
		record, err := s.planPod(request, digest)
		if err != nil {
			return lifecycle.Built{}, err
		}
		p := newPod(record)
		s.registry.addPod(p)
		if err := s.detach(ctx, func(ctx context.Context) error { return s.buildPod(ctx, p, stage) }); err != nil {
			s.abandonPod(ctx, p)
			return lifecycle.Built{}, err
		}
		return lifecycle.Built{Commit: func() (string, error) { return s.commitPod(p) }, Undo: func() { s.abandonPod(ctx, p) }}, nil
	})
	if err != nil {
		return nil, err
	}
	return &runtimeapi.RunPodSandboxResponse{PodSandboxId: id}, nil
}

// admitPod refuses, before any side effect, what is wrong or what this node cannot do.
func (s *Service) admitPod(request *runtimeapi.RunPodSandboxRequest) error {
	config := request.GetConfig()
	if err := validate.Pod(config); err != nil {
		return err
	}
	security := config.GetLinux().GetSecurityContext()
	options := security.GetNamespaceOptions()
	hostNetwork := options.GetNetwork() == nodeMode
	if err := network.ValidateSysctls(config.GetLinux().GetSysctls(), hostNetwork, options.GetIpc() == nodeMode); err != nil {
		return err
	}
	if _, err := s.confine.Pause(security, confine.Labels{}); err != nil {
		return err
	}
	if err := s.link.Err(); err != nil {
		return err
	}
	facts := s.link.Facts()
	handler, known := facts.Handler(request.GetRuntimeHandler())
	switch {
	case !known:
		return errclass.Invalid.Errorf("runtime_handler %.256q is not configured on this node (it has %s)", request.GetRuntimeHandler(), handlerNames(facts))
	case validate.OwnUserNamespace(options) && !handler.UserNamespaces:
		return s.noUserNamespaces("namespace_options.userns_options", handler)
	case validate.OwnUserNamespace(options) && hostNetwork && !facts.UserNamespacesHostNetwork:
		return errclass.Unsupported.Errorf("namespace_options.userns_options: a user namespace cannot be combined with the node's network here")
	case hostNetwork:
		return nil
	}
	if err := s.options.CNI.Ready(); err != nil {
		return errclass.WrongState.Errorf("the pod network is not ready: %w", err)
	}
	return nil
}

func (s *Service) noUserNamespaces(field string, handler backend.Handler) error {
	return errclass.Unsupported.Errorf("%s: runtime handler %q on %s %s has no user namespaces or ID-mapped mounts (they take --backend containerd with containerd 2.0, runc 1.2 or crun, and Linux 6.3)",
		field, handler.Name, s.traits.Name, s.link.Facts().Version)
}

func handlerNames(facts *backend.Facts) string {
	var names []string
	for _, handler := range facts.Handlers {
		names = append(names, fmt.Sprintf("%q", handler.Name))
	}
	return strings.Join(names, ", ")
}

// planPod decides everything that the first record must hold for an undo to be complete.
func (s *Service) planPod(request *runtimeapi.RunPodSandboxRequest, digest string) (*statev1.Pod, error) {
	config, key := request.GetConfig(), state.NewKey()
	security := config.GetLinux().GetSecurityContext()
	options := security.GetNamespaceOptions()
	handler, _ := s.link.Facts().Handler(request.GetRuntimeHandler())
	record := &statev1.Pod{
		Key: key, CreatedAt: now(), BootId: s.bootID, Config: config, Handler: request.GetRuntimeHandler(), RequestDigest: digest,
		CgroupDriver: s.node.saved.Load().GetCgroupDriver(), Hostname: config.GetHostname(), Namespaces: s.namespacePaths(key),
		HasPause: !s.traits.JoinsByPath || s.options.AlwaysPause || handler.Sandboxed || options.GetPid() == runtimeapi.NamespaceMode_POD,
	}
	if options.GetNetwork() == nodeMode {
		record.Namespaces.Net = ""
		if record.Hostname == "" {
			record.Namespaces.Uts = ""
		}
	}
	if options.GetIpc() == nodeMode {
		record.Namespaces.Ipc = ""
	} else if s.traits.JoinsByPath {
		record.ShmPath = s.shmPath(key)
	}
	if !validate.OwnUserNamespace(options) {
		record.Namespaces.User = ""
	}
	if s.traits.JoinsByPath {
		record.Id = key
	} else {
		// Containers inherit the pause container's hostname, but do not share its namespace.
		record.Namespaces.Uts = ""
	}

	nodeName, err := os.Hostname()
	if err != nil {
		return nil, err
	}
	record.Hostname = cmp.Or(record.Hostname, nodeName)
	if record.CgroupParent, err = cgroupParent(record.CgroupDriver, config.GetLinux().GetCgroupParent()); err != nil {
		return nil, err
	}
	labels, err := confine.PodLabels(security.GetSelinuxOptions())
	record.ProcessLabel, record.MountLabel = labels.Process, labels.Mount
	return record, err
}

// cgroupParent puts kubelet's path in the driver's form. Under systemd its last element names the slice.
func cgroupParent(driver, asked string) (string, error) {
	switch {
	case asked == "":
		return "", nil
	case driver != backend.Systemd:
		return filepath.Join("/", asked), nil
	case !strings.HasSuffix(filepath.Base(asked), ".slice"):
		return "", errclass.Invalid.Errorf("linux.cgroup_parent %q is not a slice, and the cgroup driver here is systemd (give kubelet the same driver)", asked)
	}
	return filepath.Base(asked), nil
}

// buildPod is undone as a whole, by removing the pod. No one else can reach the pod yet.
func (s *Service) buildPod(ctx context.Context, p *pod, stage func(string)) error {
	if err := s.store.Pods.Save(p.view.Load().Pod); err != nil {
		return err
	}
	if err := s.writePodFiles(p.view.Load()); err != nil {
		return err
	}
	build := s.buildPodByPath
	if !s.traits.JoinsByPath {
		build = s.buildPodFromPause
	}
	if err := build(ctx, p, stage); err != nil {
		return err
	}
	stage("waiting for NRI plugins")
	return s.plugins.RunPod(ctx, p.view.Load().Pod, &p.announced)
}

func (s *Service) buildPodByPath(ctx context.Context, p *pod, stage func(string)) error {
	v := p.view.Load()
	stage("creating its namespaces")
	if err := network.CreateNamespaces(v.paths(), v.GetHostname(), v.security().GetNamespaceOptions().GetUsernsOptions()); err != nil {
		return err
	}
	if err := mountShm(v); err != nil {
		return err
	}
	if handler, _ := s.link.Facts().Handler(v.GetHandler()); handler.Sandboxed {
		// A sandboxed runtime copies the network's configuration as it starts.
		if err := s.connectPod(ctx, p, stage); err != nil {
			return err
		}
		stage("starting its pause container")
		return s.startPause(ctx, p)
	}
	if !v.GetHasPause() {
		return s.connectPod(ctx, p, stage)
	}
	var pause startedPause
	var beside errgroup.Group
	beside.Go(func() (err error) {
		pause, err = s.runPause(ctx, v, nil)
		return err
	})
	err := s.connectPod(ctx, p, stage)
	stage("starting its pause container")
	if pauseErr := beside.Wait(); err == nil {
		err = pauseErr
	}
	if err != nil {
		return err
	}
	return s.intendPod(p, pause.record)
}

// buildPodFromPause connects the pause container's namespaces while the daemon finishes starting it.
func (s *Service) buildPodFromPause(ctx context.Context, p *pod, stage func(string)) error {
	v := p.view.Load()
	var made chan startedPause
	if handler, _ := s.link.Facts().Handler(v.GetHandler()); !handler.Sandboxed {
		made = make(chan startedPause, 1)
	}
	stage("starting its pause container")
	var pause startedPause
	started := make(chan error, 1)
	go func() {
		var err error
		pause, err = s.runPause(ctx, v, made)
		started <- err
	}()
	select {
	case early := <-made:
		err := s.connectPause(ctx, p, early, stage)
		stage("starting its pause container")
		// A failed start explains a failure to connect, so its error comes first.
		return cmp.Or(<-started, err)
	case err := <-started:
		if err != nil {
			return err
		}
		return s.connectPause(ctx, p, pause, stage)
	}
}

func (s *Service) connectPause(ctx context.Context, p *pod, pause startedPause, stage func(string)) error {
	if err := s.intendPod(p, pause.record); err != nil {
		return err
	}
	if err := network.PinNamespaces(p.view.Load().paths(), pause.pid); err != nil {
		return err
	}
	return s.connectPod(ctx, p, stage)
}

// connectPod runs CNI, and then sets the sysctls, which may name the interface that CNI made.
func (s *Service) connectPod(ctx context.Context, p *pod, stage func(string)) error {
	v := p.view.Load()
	if v.paths().Net != "" {
		stage("waiting for CNI ADD")
		if err := network.SetSysctls(v.paths(), v.defaultSysctls()); err != nil {
			return err
		}
		if err := s.attach(ctx, p); err != nil {
			return err
		}
	}
	if err := s.writeHosts(p.view.Load()); err != nil {
		return err
	}
	sysctls, err := v.askedSysctls()
	if err != nil {
		return err
	}
	return network.SetSysctls(v.paths(), sysctls)
}

func (s *Service) attach(ctx context.Context, p *pod) error {
	v := p.view.Load()
	attachment, err := s.options.CNI.Plan(v.GetId(), v.paths().Net, v.GetConfig(), s.node.saved.Load().GetPodCidrs(), v.cgroupPath())
	if err != nil {
		return err
	}
	if err := s.intendPod(p, func(r *statev1.Pod) { r.Attachment = saveAttachment(attachment) }); err != nil {
		return err
	}
	ips, err := s.options.CNI.Add(ctx, attachment)
	if err != nil {
		return err
	}
	s.notePod(p, func(r *statev1.Pod) { r.Ips = slices.Clone(ips) })
	return nil
}

func (s *Service) commitPod(p *pod) (string, error) {
	if err := s.intendPod(p, func(r *statev1.Pod) { r.Phase = statev1.Pod_READY }); err != nil {
		return "", err
	}
	v := p.view.Load()
	s.emit(p, v.GetId(), runtimeapi.ContainerEventType_CONTAINER_CREATED_EVENT)
	s.emit(p, v.GetId(), runtimeapi.ContainerEventType_CONTAINER_STARTED_EVENT)
	if v.GetHasPause() {
		// A hint of the pause container's death found no pod while this one was hidden.
		s.checkPodSoon(p)
	}
	p.log().WithField("ips", v.GetIps()).Info("Pod is ready")
	return v.GetId(), nil
}

// abandonPod undoes a create. What cannot be undone now is left to the supervisor.
func (s *Service) abandonPod(ctx context.Context, p *pod) {
	p.abandoned.Store(true)
	err := s.detach(ctx, func(ctx context.Context) error {
		return p.lock.exclusive(ctx, func() error { return s.removePod(ctx, p) })
	})
	if err != nil {
		p.log().WithError(err).Warn("Will try again to undo the pod's creation")
		s.reconcileSoon()
	}
}

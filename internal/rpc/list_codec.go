package rpc

import (
	"runtime"
	"sync"
	"weak"

	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// itemsField is the number of a list reply's only field.
const itemsField = 1

// listCodec caches the encoding of each listed pod and container, since kubelet asks for them every second.
// The cache is keyed by pointer. That is safe because the core never changes an item: a new state gets a new one.
type listCodec struct {
	encoding.CodecV2
	pods       encodedItems[runtimeapi.PodSandbox, *runtimeapi.PodSandbox]
	containers encodedItems[runtimeapi.Container, *runtimeapi.Container]
}

func newListCodec() *listCodec { return &listCodec{CodecV2: encoding.GetCodecV2(protocodec.Name)} }

func (c *listCodec) Marshal(message any) (mem.BufferSlice, error) {
	switch reply := message.(type) {
	case *runtimeapi.ListPodSandboxResponse:
		return c.pods.marshal(reply.GetItems())
	case *runtimeapi.ListContainersResponse:
		return c.containers.marshal(reply.GetContainers())
	}
	return c.CodecV2.Marshal(message)
}

// encodedItems maps weak pointers to encodings. An entry is dropped when its item is garbage-collected.
type encodedItems[T any, M interface {
	*T
	proto.Message
}] struct{ byItem sync.Map }

func (e *encodedItems[T, M]) marshal(items []*T) (mem.BufferSlice, error) {
	fields, size := make([][]byte, len(items)), 0
	for i, item := range items {
		var err error
		if fields[i], err = e.field(item); err != nil {
			return nil, err
		}
		size += len(fields[i])
	}
	pool := mem.DefaultBufferPool()
	buffer := pool.Get(size)
	*buffer = (*buffer)[:0]
	for _, field := range fields {
		*buffer = append(*buffer, field...)
	}
	return mem.BufferSlice{mem.NewBuffer(buffer, pool)}, nil
}

// field returns the item as an element of a reply.
func (e *encodedItems[T, M]) field(item *T) ([]byte, error) {
	key := weak.Make(item)
	if field, known := e.byItem.Load(key); known {
		return field.([]byte), nil
	}
	body, err := proto.Marshal(M(item))
	if err != nil {
		return nil, err
	}
	field := protowire.AppendBytes(protowire.AppendTag(nil, itemsField, protowire.BytesType), body)
	if _, raced := e.byItem.LoadOrStore(key, field); !raced {
		runtime.AddCleanup(item, func(key weak.Pointer[T]) { e.byItem.Delete(key) }, key)
	}
	return field, nil
}

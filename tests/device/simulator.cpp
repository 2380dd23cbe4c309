// Two simulated GPUs, as a torch backend. simulator.py compiles and loads this file.
//
// A tensor on such a device is a CPU tensor with another label. Every operator first makes the
// checks that CUDA would make. It then labels its arguments "cpu", runs the CPU's kernel, and gives
// the device's label to the arguments and the results. So views and resizing need no code here.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <set>

namespace {

using c10::Device, c10::DeviceIndex, c10::DispatchKey, c10::IValue, c10::Stream;

constexpr auto kSim = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex kDevices = 2;
thread_local DeviceIndex current = 0;

Device sim(DeviceIndex index) { return {kSim, index < 0 ? current : index}; }

// Labels. A pointer to a member, taken in a subclass, reaches the protected field of any object.

struct TensorLabel : c10::TensorImpl {
  static constexpr auto field = &TensorLabel::device_opt_;
};

struct SimGenerator : at::CPUGeneratorImpl {
  explicit SimGenerator(Device device) { device_ = device; }
  void label(Device device) { device_ = device; }
  // As on CUDA, a seed gives other numbers than it gives on the CPU.
  void set_current_seed(uint64_t seed) override { CPUGeneratorImpl::set_current_seed(~seed); }
  uint64_t current_seed() const override { return ~CPUGeneratorImpl::current_seed(); }
  SimGenerator* clone_impl() const override {
    auto* copy = new SimGenerator(device_);
    copy->set_state(*get_state());
    return copy;
  }
};

void label(const c10::Storage& storage, Device device) {
  storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
}

void label(const IValue& value, Device device) {
  if (value.isStorage()) {
    label(value.toStorage(), device);
  } else if (value.isGenerator()) {
    static_cast<SimGenerator*>(value.toGenerator().unsafeGetGeneratorImpl())->label(device);
  } else {
    auto* tensor = value.toTensor().unsafeGetTensorImpl();
    tensor->_change_backend_component_keys(device);
    tensor->*TensorLabel::field = device;
    label(tensor->storage(), device);
  }
}

// Labels values "cpu" for as long as it lives, and so also restores them after an exception.
struct OnHost {
  std::vector<std::pair<IValue, Device>> homes;
  void add(const IValue& value, Device home) { homes.emplace_back(value, home); }
  void enter() const {
    for (auto& [value, home] : homes) label(value, c10::kCPU);
  }
  ~OnHost() {
    for (auto& [value, home] : homes) label(value, home);
  }
};

// What torch asks of a backend. There is one stream, and its work is always done.

struct Memory : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto memory = c10::GetCPUAllocator()->allocate(bytes);
    memory.unsafe_set_device(sim(current));
    return memory;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

struct Devices : c10::impl::NoOpDeviceGuardImpl<kSim> {
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return sim(current); }
  void uncheckedSetDevice(Device device) const noexcept override {
    current = sim(device.index()).index();
  }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  Device exchangeDevice(Device device) const override {
    return sim(std::exchange(current, sim(device.index()).index()));
  }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, sim(device.index()));
  }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<SimGenerator>(sim(index));
  }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    static auto* own = new at::Generator[kDevices]{getNewGenerator(0), getNewGenerator(1)};
    return own[sim(index).index()];
  }
};

// The operators.

// Calls `visit` on each tensor, storage or generator in a value, with its device.
template <class Visit>
void each_placed(const IValue& value, const Visit& visit) {
  if (value.isList()) {
    for (const IValue& item : value.toListRef()) each_placed(item, visit);
  } else if (value.isTensor() && value.toTensor().defined()) {
    visit(value, value.toTensor().device());
  } else if (value.isStorage()) {
    visit(value, value.toStorage().device());
  } else if (value.isGenerator()) {
    visit(value, value.toGenerator().device());
  }
}

bool cuda_takes_from_host(const c10::Argument& argument, const IValue& value) {
  if (!value.isTensor()) return false;
  const bool is_list = argument.type()->kind() == c10::ListType::Kind;
  const bool is_index = is_list && argument.name() == "indices";
  const bool is_output = argument.alias_info() && argument.alias_info()->isWrite();
  return is_index || (value.toTensor().dim() == 0 && !is_output);
}

bool is_generator(const c10::Argument& argument) {
  const auto* optional = argument.type()->castRaw<c10::OptionalType>();
  return optional && optional->getElementType()->kind() == c10::GeneratorType::Kind;
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> products{"aten::addmm", "aten::bmm", "aten::dot", "aten::mm"};
  const auto& name = op.schema().name();
  const auto& arguments = op.schema().arguments();
  const size_t first = stack->size() - arguments.size();
  const bool copies = name == "aten::copy_";

  std::optional<Device> device;
  for (size_t i = first; i < stack->size(); ++i) {
    IValue& given = (*stack)[i];
    if (given.isDevice()) {
      device = sim(given.toDevice().index());
      given = Device(c10::kCPU);
    }
    each_placed(given, [&](const IValue& value, Device home) {
      if (!device && home.type() == kSim && !value.isGenerator()) device = home;
    });
  }
  TORCH_CHECK(device, "Expected a 'cpu' device type for generator in ", name);
  if (products.count(name)) {
    const auto dtype = (*stack)[first].toTensor().scalar_type();
    TORCH_CHECK(!c10::isIntegralType(dtype, true), name, " is not implemented for ", dtype);
  }

  OnHost host;
  for (size_t i = 0; i < arguments.size(); ++i) {
    IValue& given = (*stack)[first + i];
    if (given.isNone() && is_generator(arguments[i])) {
      given = at::detail::getPrivateUse1Hooks().getDefaultGenerator(device->index());
    }
    each_placed(given, [&](const IValue& value, Device home) {
      if (home.type() == kSim) host.add(value, home);
      const bool is_excused = home.is_cpu() && cuda_takes_from_host(arguments[i], value);
      TORCH_CHECK(home == *device || copies || is_excused,
                  "Expected all tensors to be on the same device, but ", name, " runs on ", *device,
                  " and its `", arguments[i].name(), "` is on ", home);
    });
  }

  host.enter();
  c10::impl::ExcludeDispatchKeyGuard done_already(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
      c10::python_ks);
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  for (size_t i = first; i < stack->size() && !copies; ++i) {
    each_placed((*stack)[i], [&](const IValue& result, Device) { host.add(result, *device); });
  }
}

// As between the CPU and CUDA, `module.to(device)` keeps the Parameter objects.
bool can_swap_data(const at::Tensor&, const at::Tensor&) { return true; }

// It is never deleted, since that would take its kernels away again.
torch::Library* kernels_for(DispatchKey key) {
  return new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
}

}  // namespace

extern "C" void register_backend() {
  c10::SetAllocator(kSim, new Memory);
  c10::impl::DeviceGuardImplRegistrar(kSim, new Devices);
  at::RegisterPrivateUse1HooksInterface(new Hooks);

  // These have one kernel for all devices, which picks among the backends that it knows.
  const std::set<std::string> choosers{
      "aten::convolution", "aten::convolution_backward", "aten::copy_"};
  auto* aten = kernels_for(DispatchKey::PrivateUse1);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& op : dispatcher.getAllOpNames()) {
    const bool chooses = choosers.count(op.name) && op.overload_name.empty();
    const bool has_kernel = dispatcher.findOp(op)->hasKernelForDispatchKey(DispatchKey::CPU);
    if (op.getNamespace() == "aten" && (chooses || has_kernel)) {
      auto kernel = torch::CppFunction::makeFromBoxedFunction<run_on_host>();
      aten->impl(c10::toString(op).c_str(), std::move(kernel));
    }
  }
  aten->impl("_has_compatible_shallow_copy_type", can_swap_data);
  auto* above = kernels_for(DispatchKey::AutogradPrivateUse1);
  above->impl("_has_compatible_shallow_copy_type", can_swap_data);
}

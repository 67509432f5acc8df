// The TensorFlow op that sums a tensor over the BytePS workers.
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "worker.h"

namespace byteps_host {
namespace {

namespace tf = tensorflow;

template <Type kType>
class PushPullOp : public tf::AsyncOpKernel {
 public:
  using tf::AsyncOpKernel::AsyncOpKernel;

  void ComputeAsync(tf::OpKernelContext* context, DoneCallback done) override {
    const tf::Tensor& input = context->input(0);
    tf::Tensor* output = nullptr;
    OP_REQUIRES_OK_ASYNC(context, context->allocate_output(0, input.shape(), &output), done);
    if (input.NumElements() == 0) return done();  // BytePS aborts on an empty tensor.
    const std::string refusal = Submit({kType, static_cast<const char*>(input.data()),
                                        static_cast<char*>(output->data()), input.TotalBytes(),
                                        done});
    OP_REQUIRES_ASYNC(context, refusal.empty(), absl::FailedPreconditionError(refusal), done);
  }
};

// Stateful, so that TensorFlow neither folds, merges, prunes nor reorders the calls.
REGISTER_OP("BytepsHostPushPull")
    .Attr("T: {float32, float64, int32, int64}")
    .Input("tensor: T")
    .Output("sum: T")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::UnchangedShape);

#define REGISTER_PUSH_PULL(T, type) \
  REGISTER_KERNEL_BUILDER( \
      Name("BytepsHostPushPull").Device(tf::DEVICE_CPU).TypeConstraint<T>("T"), PushPullOp<type>)

REGISTER_PUSH_PULL(float, Type::kFloat32);
REGISTER_PUSH_PULL(double, Type::kFloat64);
REGISTER_PUSH_PULL(int32_t, Type::kInt32);
REGISTER_PUSH_PULL(int64_t, Type::kInt64);

}  // namespace
}  // namespace byteps_host
